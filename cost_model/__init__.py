"""Description, sizes and device in; priced launch plans out."""
