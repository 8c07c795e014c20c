"""Videos to features: dataset discovery, decoding, feature extractors and the extraction job."""
