"""The wire between routers and workers. `make proto` generates the worker_pb2 files from proto/."""

PROTOCOL_VERSION = 1

# A prompt of any length is one message; gRPC's own limit is 4 MiB.
_ANY_SIZE = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]

SECRET_HEADER = "baton-secret-bin"

SERVER_OPTIONS = [
    *_ANY_SIZE,
    ("grpc.so_reuseport", 0),  # or two workers could share a port without noticing
    # Pings find a router that has frozen or whose host has gone, so that its requests are freed.
    ("grpc.keepalive_time_ms", 3000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
]

CHANNEL_OPTIONS = [
    *_ANY_SIZE,
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # so that a new channel does not inherit a hung connection
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]

# Unless an autoscaler repeats a role within this time, it has been turned off, and the first role holds again.
ROLE_SECONDS = 600
