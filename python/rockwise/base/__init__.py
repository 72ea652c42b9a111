"""What every package uses: errors, dtypes, the disk cache and locks."""
