"""Video files and live streams as sequences of frames, scaled and sampled like training clips."""
