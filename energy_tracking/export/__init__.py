"""Where figures are logged. Nothing here that talks to a tracker runs on the job's threads."""
