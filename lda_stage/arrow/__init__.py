"""Operations on Arrow types and arrays."""
