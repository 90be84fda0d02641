"""Text and HTML reports, generated from results alone."""
