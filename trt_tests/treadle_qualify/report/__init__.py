"""What a run leaves behind: JSON, JUnit XML and an HTML page."""
