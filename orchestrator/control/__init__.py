"""The lease on a run folder, and how other processes reach its holder. All of it goes through the folder itself."""
