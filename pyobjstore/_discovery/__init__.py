"""Which file a job, a name or a Ref's token means, and this process's connection to it."""
