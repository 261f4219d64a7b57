"""The TVM engine. TVM itself is imported only in a child process."""
