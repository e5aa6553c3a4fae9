"""The bundled implementations. They use the public API alone, never the references."""
