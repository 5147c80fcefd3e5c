"""Running the chapters and building the book."""
