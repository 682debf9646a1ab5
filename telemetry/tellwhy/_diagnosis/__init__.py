"""Why an upstream's answer is a failure, if it is one."""
