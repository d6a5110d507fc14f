"""What a step costs on a card that is absent, from the programs that it would run."""
