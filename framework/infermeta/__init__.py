"""Shape and dtype inference. These functions check a call and never see its data."""
