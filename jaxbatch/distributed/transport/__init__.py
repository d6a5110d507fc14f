"""The codec and the framed link between hosts. Moves arrays; knows no model."""
