"""Feature stores: arrays to and from bytes, with their catalog, verification and transfer."""
