"""The two streams: spans from the job's own threads, and stamps from a background one."""
