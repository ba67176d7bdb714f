"""A small site that counts and indexes the words of text files, in tasks."""
