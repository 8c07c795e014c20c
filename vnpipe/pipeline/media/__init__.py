"""Reading video and audio from files."""
