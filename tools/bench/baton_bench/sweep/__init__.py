"""`baton bench serve --sweep`, whose search for a rate `baton bench tune` shares."""
