"""Where each request's time went. One record feeds its log line, its trace and the page's timeline."""
