"""The bundled operations: a module or a folder for each family."""
