/*
 * One side's work for a 64-byte message each way, on whichever libibverbs is loaded: the twin of
 * host-tests/benches/instructions/round_trip. Both sides are on the first port of the first device.
 */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TURNS = 1024, DEPTH = 64, BYTES = 64 };

#define CHECK(condition) \
	((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

struct side {
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_sge sink, source;
	struct ibv_recv_wr receive;
	struct ibv_send_wr send;
	volatile uint8_t inbox[BYTES];
	uint8_t outbox[BYTES];
};

/* The third is its own peer, and only tells how far the card has come. */
static struct side sides[3], *const marker = &sides[2];

/* Callgrind counts here. The work requests are filled in beforehand, and no poll is empty. */
__attribute__((noipa)) static int measured_round_trip_verbs(struct side *side)
{
	struct ibv_recv_wr *bad_receive;
	struct ibv_send_wr *bad_send;
	struct ibv_wc wc;

	for (int completion = 0; completion < 2; completion++) {
		if (ibv_poll_cq(side->cq, 1, &wc) != 1 || wc.status != IBV_WC_SUCCESS)
			return 0;
		if (wc.opcode == IBV_WC_RECV ? ibv_post_send(side->qp, &side->send, &bad_send) :
					       ibv_post_recv(side->qp, &side->receive, &bad_receive))
			return 0;
	}
	return 1;
}

static void open_side(struct side *side, struct ibv_mr *mr)
{
	CHECK(side->cq = ibv_create_cq(mr->context, 2 * DEPTH, NULL, NULL, 0));
	struct ibv_qp_init_attr wanted = {
		.send_cq = side->cq, .recv_cq = side->cq, .qp_type = IBV_QPT_RC, .cap = { DEPTH, DEPTH, 1, 1, 0 },
	};
	struct ibv_qp_attr init = { .qp_state = IBV_QPS_INIT, .port_num = 1 };

	CHECK(side->qp = ibv_create_qp(mr->pd, &wanted));
	CHECK(!ibv_modify_qp(side->qp, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	side->sink = (struct ibv_sge){ (uintptr_t)side->inbox, BYTES, mr->lkey };
	side->source = (struct ibv_sge){ (uintptr_t)side->outbox, BYTES, mr->lkey };
	side->receive = (struct ibv_recv_wr){ .sg_list = &side->sink, .num_sge = 1 };
	side->send = (struct ibv_send_wr){
		.sg_list = &side->source, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED,
	};
}

static void connect_to(struct side *side, const struct side *peer, uint16_t lid)
{
	struct ibv_recv_wr *bad;
	struct ibv_qp_attr route = {
		.qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qp->qp_num,
		.ah_attr = { .dlid = lid, .port_num = 1 }, .min_rnr_timer = 12,
		.max_dest_rd_atomic = 1, .max_rd_atomic = 1, .timeout = 20, .retry_cnt = 7, .rnr_retry = 7,
	};

	CHECK(!ibv_modify_qp(side->qp, &route, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			     IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	route.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(side->qp, &route, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			     IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
	for (int receive = 0; receive < 2; receive++)
		CHECK(!ibv_post_recv(side->qp, &side->receive, &bad));
}

/* Waits for both messages of `round`, and then for a later one's completion, behind theirs. */
static void await_round(uint8_t round)
{
	struct ibv_recv_wr *bad_receive;
	struct ibv_send_wr *bad_send;
	struct ibv_wc wc;

	for (int side = 0; side < 2; side++)
		for (int byte = 0; byte < BYTES; byte++)
			while (sides[side].inbox[byte] != round)
				usleep(200);
	CHECK(!ibv_post_recv(marker->qp, &marker->receive, &bad_receive));
	CHECK(!ibv_post_send(marker->qp, &marker->send, &bad_send));
	for (int completion = 0; completion < 2; completion++) {
		int found;

		while (!(found = ibv_poll_cq(marker->cq, 1, &wc)))
			usleep(200);
		CHECK(found == 1 && wc.status == IBV_WC_SUCCESS);
	}
}

int main(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;
	struct ibv_port_attr port;
	struct ibv_send_wr *bad;
	struct ibv_pd *pd;
	struct ibv_mr *mr;

	CHECK(devices && devices[0] && (context = ibv_open_device(devices[0])));
	do {
		usleep(100000);
		CHECK(!ibv_query_port(context, 1, &port));
	} while (port.state != IBV_PORT_ACTIVE);
	CHECK((pd = ibv_alloc_pd(context)) && (mr = ibv_reg_mr(pd, sides, sizeof sides, IBV_ACCESS_LOCAL_WRITE)));
	for (int side = 0; side < 3; side++)
		open_side(&sides[side], mr);
	connect_to(marker, marker, port.lid);
	for (int side = 0; side < 2; side++)
		connect_to(&sides[side], &sides[!side], port.lid);

	for (int round = 1; round <= TURNS / 2 + 1; round++) {
		for (int side = 0; side < 2; side++) {
			memset(sides[side].outbox, round, BYTES);
			if (round == 1)
				CHECK(!ibv_post_send(sides[side].qp, &sides[side].send, &bad));
			else
				CHECK(measured_round_trip_verbs(&sides[side]));
		}
		await_round(round);
	}
	return 0;
}
