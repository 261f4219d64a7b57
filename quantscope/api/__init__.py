"""The public functions, one a command. Each imports the heavy libraries only once its arguments are checked."""
