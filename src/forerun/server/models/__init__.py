"""The models behind the port. `pool` loads and unloads them, and `base` says what a kind of model must do."""
