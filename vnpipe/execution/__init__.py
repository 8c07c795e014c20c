"""Where work runs: threads, child processes, Ray and devices."""
