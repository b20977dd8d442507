"""The programs that test_whole_jobs.py measures, each with its peers."""
