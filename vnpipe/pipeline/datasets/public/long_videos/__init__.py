"""The public datasets that consist of long videos with temporal annotations."""
