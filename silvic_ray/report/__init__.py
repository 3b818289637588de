"""What a run tells its operator: distributions, drift, the JSON report and the page."""
