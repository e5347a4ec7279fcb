/* Starts the card behind <infiniband/verbs.h> and <rdma/rdma_cma.h>. docs/porting.md shows how. */
#pragma once

#include <bareverbs/libc.h>

#ifdef __cplusplus
extern "C" {
#endif

struct bareverbs_range { uintptr_t start; size_t bytes; };

/* The card must see RAM coherently, and at the CPU's addresses. */
struct bareverbs_board {
	/* The host bridge's configuration space (ECAM), and its window below 4 GiB. */
	struct bareverbs_range configuration, window;
	/* Nonzero unless an earlier boot stage has given the BARs their addresses. */
	int enumerate;
	/* What ibv_reg_mr may register. */
	struct bareverbs_range ram;
	/* The library's own for good: 15 MiB and its queues' rings, and room for its objects. */
	struct bareverbs_range dma, heap;
	/* How many connections, queue pairs and completion queues there may be. */
	uint32_t connections;
	/* Such as "10.0.0.2/24", or null. */
	const char *address;
	/* Nonzero to manage an InfiniBand port whose cable leads straight to another card. */
	int manage_cable;

	/* A clock that never goes back. */
	uint64_t (*nanoseconds)(void);
	/* Bytes that differ between boots and that a peer cannot predict. Returns 0 if it has them. */
	int (*entropy)(void *bytes, size_t count);
	/* Takes a line, such as why a call has failed. May be null. */
	void (*log)(const char *line);
};

/* Starts the first card, and waits a while for its port to be ready. Returns 0, or -1 and logs why. */
int bareverbs_start(const struct bareverbs_board *board);

/*
 * Answers the fabric. Calls that block do this, and so does ibv_poll_cq when it finds nothing.
 * While it makes none of those, the program must call this at least every 100 ms.
 */
void bareverbs_poll(void);

#ifdef __cplusplus
}
#endif
