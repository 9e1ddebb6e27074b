"""From a Graph to a Session, and the plans that it keeps."""
