"""A command's settings, from its words, a config file and the environment, in Baton's spelling or in vLLM's."""
