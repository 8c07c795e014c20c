"""`vnpipe merge`: join the clips, features and annotations of several stores."""
