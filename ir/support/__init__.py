"""What every package uses and none owns: errors, limits, files, threads and imports."""
