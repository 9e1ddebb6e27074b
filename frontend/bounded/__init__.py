"""Plans that are built for bounds on the named sizes, and read the true sizes when they run."""
