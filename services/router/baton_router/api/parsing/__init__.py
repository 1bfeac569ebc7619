"""How a body is parsed, and the fields that several routes share."""
