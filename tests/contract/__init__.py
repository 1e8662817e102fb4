"""What every pool promises, whatever its backend and however it is reached."""
