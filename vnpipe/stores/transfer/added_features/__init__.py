"""`Store.add_feature`: save arrays that the user computes in Python."""
