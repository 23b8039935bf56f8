"""Other programs' netfilter rules: listing them, and working out what they would do to a packet."""
