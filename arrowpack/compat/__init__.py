"""Drop-in layers for other tools' interfaces, and adapters for training frameworks."""
