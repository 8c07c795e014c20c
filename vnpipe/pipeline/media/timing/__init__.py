"""The display time of each frame: timestamp rules, packet scanning and the `Timeline`."""
