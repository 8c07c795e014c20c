"""What the user is told about a video that was read. Each is printed beside a count or a name."""

NO_FRAME_RATE = "no frame rate, so 25 fps was assumed; --source-fps sets it"
TIMESTAMP_GAPS = "gaps in the timestamps"
STALLED_TIMESTAMPS = "stalled timestamps, replaced at the video's frame rate"
INTERRUPTED_RECORDING = "interrupted recording, read up to its last whole fragment"
UNDECODABLE_AUDIO = "audio that cannot be decoded"
