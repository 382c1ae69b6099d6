"""The private APIs of other libraries, in one module for each library."""
