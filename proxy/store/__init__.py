"""SQLite and PostgreSQL behind one interface, and the files beside them."""
