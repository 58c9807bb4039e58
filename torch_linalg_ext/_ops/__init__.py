"""The ops, one file for each family: schema, checks, shapes, derivatives and public function."""
