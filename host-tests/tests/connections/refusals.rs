//! A call that cannot work is refused at once, with the cause.
