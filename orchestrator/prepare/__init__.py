"""All that happens before the first step: checking the job, the rules of a resume, ids, the cache and warm starts."""
