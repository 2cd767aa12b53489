"""What each trainer and server needs, from a fitted workflow. One module for each."""
