"""Violence detection in videos and live streams: window scores, segments, events, ONNX export."""
