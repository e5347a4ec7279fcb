/*
 * The verbs that no packaged program uses. The same binary runs on Linux's stack and on ours, so
 * Linux's driver shows the simulator each of them, and is then the peer of ours.
 * Each step prints "passed: NAME" on the side that judges it.
 */
#include <poll.h>

#include "../../../transport/examples/linux/endpoint.h"
#include "clock.h"

enum { DEPTH = 16, REGION = 1 << 16, QUIET_MS = 300, PATIENCE_MS = 60000, QKEY = 0x11111111 };
enum { IMMEDIATE = 0x1234abcd, SLOW_US = 60000, ROUNDS = 10, PSN_MASK = 0xffffff };

struct note { uint64_t address; uint32_t key, number; };

static struct {
	uint8_t region[REGION];
	uint64_t counter;
	struct note inbox, outbox;
} memory;
static struct rdma_cm_id *id;
static struct ibv_mr *mr;
static struct note peer;

#define check(claim) ((claim) ? (void)0 : fail("line %d: not true: %s", __LINE__, #claim))
#define ok(call) must(errno = (call))
#define SGE(field) (&(struct ibv_sge){ (uintptr_t)&(field), sizeof(field), mr->lkey })
#define REMOTE(field) (peer.address + offsetof(typeof(memory), field))

static void passed(const char *step) { printf("passed: %s\n", step); }

static bool readable(int fd, int milliseconds)
{
	return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, milliseconds) == 1;
}

static void post(struct ibv_qp *qp, struct ibv_send_wr request)
{
	struct ibv_send_wr *refused;
	request.num_sge = request.sg_list != NULL;
	ok(ibv_post_send(qp, &request, &refused));
}

static struct ibv_wc execute(struct ibv_qp *qp, struct ibv_send_wr request)
{
	request.send_flags |= IBV_SEND_SIGNALED;
	post(qp, request);
	return next_completion(qp->send_cq);
}

static void succeed(struct ibv_send_wr request) { check(!execute(id->qp, request).status); }

static void post_receive(struct ibv_qp *qp, struct ibv_sge *into)
{
	struct ibv_recv_wr *refused, receive = { .sg_list = into, .num_sge = 1 };
	ok(ibv_post_recv(qp, &receive, &refused));
}

static void say(struct note note, unsigned flags)
{
	memory.outbox = note;
	succeed((struct ibv_send_wr){ .opcode = IBV_WR_SEND, .sg_list = SGE(memory.outbox), .send_flags = flags });
}

/* The two sides take turns, so one receive is enough. */
static struct ibv_wc hear(struct note *note)
{
	struct ibv_wc completion = next_success(id->recv_cq);
	if (note)
		*note = memory.inbox;
	post_receive(id->qp, SGE(memory.inbox));
	return completion;
}

static void go(void) { say((struct note){ 0 }, 0); }

static void take_event(struct ibv_cq *cq)
{
	void *context;
	check(readable(cq->channel->fd, PATIENCE_MS));
	must(ibv_get_cq_event(cq->channel, &cq, &context));
	ibv_ack_cq_events(cq, 1);
}

static void expect_async(enum ibv_event_type type, void *object)
{
	struct ibv_async_event event;
	do {
		check(readable(id->verbs->async_fd, PATIENCE_MS));
		must(ibv_get_async_event(id->verbs, &event));
		ibv_ack_async_event(&event);
		printf("event: %s\n", ibv_event_type_str(event.event_type));
	} while (event.event_type != type);
	check((void *)event.element.qp == object);
}

static struct ibv_qp_attr query(struct ibv_qp *qp)
{
	struct ibv_qp_attr state;
	struct ibv_qp_init_attr sizes;
	ok(ibv_query_qp(qp, &state, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_RQ_PSN | IBV_QP_AV, &sizes));
	return state;
}

static void enter(struct ibv_qp *qp, enum ibv_qp_state state, int mask)
{
	struct ibv_qp_attr to = { .qp_state = state, .port_num = id->port_num, .qkey = QKEY, .en_sqd_async_notify = 1 };
	ok(ibv_modify_qp(qp, &to, IBV_QP_STATE | mask));
}

static void fill(uint8_t seed)
{
	for (size_t i = 0; i < REGION; i++)
		memory.region[i] = i * 7 + i / 251 + seed;
}

static bool holds(const void *bytes, size_t offset, size_t length, uint8_t seed)
{
	for (size_t i = offset; i < offset + length; i++)
		if (((const uint8_t *)bytes)[i - offset] != (uint8_t)(i * 7 + i / 251 + seed))
			return false;
	return true;
}

static struct ibv_send_wr write_with(uint32_t key, struct ibv_sge *from)
{
	return (struct ibv_send_wr){ .opcode = IBV_WR_RDMA_WRITE, .sg_list = from, .wr.rdma = { peer.address, key } };
}

/* The shortest of several waits for the event of one completion. */
static double event_delay(uint16_t count, uint16_t microseconds)
{
	struct ibv_modify_cq_attr moderation = { IBV_CQ_ATTR_MODERATE, { count, microseconds } };
	ok(ibv_modify_cq(id->send_cq, &moderation));
	double shortest = PATIENCE_MS;
	for (int round = 0; round < ROUNDS; round++) {
		struct ibv_send_wr request = write_with(peer.key, NULL);
		request.send_flags = IBV_SEND_SIGNALED;
		ok(ibv_req_notify_cq(id->send_cq, 0));
		double start = seconds();
		post(id->qp, request);
		take_event(id->send_cq);
		double delay = seconds() - start;
		shortest = delay < shortest ? delay : shortest;
		next_success(id->send_cq);
	}
	return shortest * 1e6;
}

/* A datagram queue pair's errors, which need no peer. Its datagrams go to the peer's port. */
static void datagram_errors(void)
{
	struct ibv_cq *cq = need(ibv_create_cq(id->verbs, 1, NULL, NULL, 0));
	int too_many = 2 * cq->cqe + 2;
	struct ibv_qp_init_attr sizes = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_UD, .cap = { too_many, 1, 1, 1, 0 } };
	struct ibv_qp *qp = need(ibv_create_qp(id->pd, &sizes));
	enter(qp, IBV_QPS_INIT, IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_QKEY);
	enter(qp, IBV_QPS_RTR, 0);
	enter(qp, IBV_QPS_RTS, IBV_QP_SQ_PSN);
	struct ibv_qp_attr connected = query(id->qp);
	struct ibv_ah *ah = need(ibv_create_ah(id->pd, &connected.ah_attr));
	struct ibv_sge good = *SGE(memory.outbox), bad = good;
	bad.lkey ^= 0x100;
	struct ibv_send_wr send = { .opcode = IBV_WR_SEND, .sg_list = &bad, .wr.ud = { ah, 0xabcde, QKEY } };

	check(execute(qp, send).status == IBV_WC_LOC_PROT_ERR && query(qp).qp_state == IBV_QPS_SQE);
	enter(qp, IBV_QPS_RTS, 0);
	send.sg_list = &good;
	check(!execute(qp, send).status);
	passed("resuming after a send error");

	send.send_flags = IBV_SEND_SIGNALED;
	struct ibv_send_wr list[too_many], *refused;
	for (int i = 0; i < too_many; i++) {
		list[i] = send;
		list[i].num_sge = 1;
		list[i].next = i + 1 < too_many ? list + i + 1 : NULL;
	}
	ok(ibv_post_send(qp, list, &refused));
	expect_async(IBV_EVENT_CQ_ERR, cq);
	ok(ibv_destroy_qp(qp));
	ok(ibv_destroy_cq(cq));
	ok(ibv_destroy_ah(ah));
	passed("CQ overrun");
}

static void initiator(void)
{
	fill(1);
	struct ibv_send_wr request = write_with(peer.key, SGE(memory.region));
	request.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
	request.imm_data = htobe32(IMMEDIATE);
	succeed(request);
	hear(NULL);

	/* Without the fence, the send would leave before the end of the read has come. */
	request.opcode = IBV_WR_RDMA_READ;
	post(id->qp, request);
	struct ibv_sge tail = { (uintptr_t)memory.region + REGION - sizeof(struct note), sizeof(struct note), mr->lkey };
	succeed((struct ibv_send_wr){ .opcode = IBV_WR_SEND, .sg_list = &tail, .send_flags = IBV_SEND_FENCE });
	hear(NULL);

	say((struct note){ 0 }, 0);
	hear(NULL);
	say((struct note){ 0 }, IBV_SEND_SOLICITED);
	hear(NULL);

	say((struct note){ .number = query(id->qp).sq_psn }, 0);
	hear(NULL);

	request = (struct ibv_send_wr){ .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .sg_list = SGE(memory.counter) };
	request.wr.atomic = (typeof(request.wr.atomic)){ REMOTE(counter), 5, 0, peer.key };
	succeed(request);
	request.opcode = IBV_WR_ATOMIC_CMP_AND_SWP;
	succeed(request);
	check(memory.counter != 0);
	/* The swap for zero was made only if the sum was right. */
	succeed(request);
	check(memory.counter == 0);
	passed("atomics");

	double slow = event_delay(DEPTH, SLOW_US), quick = event_delay(0, 0);
	printf("an event takes %.0f us, and %.0f us with moderation\n", quick, slow);
	check(quick < SLOW_US * 0.9 && slow >= SLOW_US * 0.9);
	passed("CQ moderation");

	enter(id->qp, IBV_QPS_SQD, IBV_QP_EN_SQD_ASYNC_NOTIFY);
	expect_async(IBV_EVENT_SQ_DRAINED, id->qp);
	request = write_with(peer.key, NULL);
	request.send_flags = IBV_SEND_SIGNALED;
	post(id->qp, request);
	usleep(QUIET_MS * 1000);
	struct ibv_wc early;
	check(!ibv_poll_cq(id->send_cq, 1, &early) && query(id->qp).qp_state == IBV_QPS_SQD);
	enter(id->qp, IBV_QPS_RTS, 0);
	next_success(id->send_cq);
	passed("pausing and draining");

	datagram_errors();

	struct note window;
	go();
	hear(&window);
	fill(3);
	request = write_with(window.key, SGE(memory.region));
	request.wr.rdma.remote_addr = window.address;
	succeed(request);

	for (uint8_t type = IBV_MW_TYPE_1; type <= IBV_MW_TYPE_2; type++) {
		go();
		hear(&window);
		fill(10 + type);
		succeed(write_with(window.key, SGE(memory.region)));
	}
	succeed((struct ibv_send_wr){ .opcode = IBV_WR_SEND_WITH_INV, .invalidate_rkey = window.key });
	hear(NULL);
	check(execute(id->qp, write_with(window.key, SGE(memory.counter))).status == IBV_WC_REM_ACCESS_ERR);
}

static void target(void)
{
	struct ibv_wc heard = hear(NULL);
	check(heard.opcode == IBV_WC_RECV_RDMA_WITH_IMM && heard.wc_flags & IBV_WC_WITH_IMM);
	check(be32toh(heard.imm_data) == IMMEDIATE && heard.byte_len == REGION && holds(memory.region, 0, REGION, 1));
	passed("write with immediate data");
	fill(2);
	go();

	struct note note;
	hear(&note);
	check(holds(&note, REGION - sizeof note, sizeof note, 2));
	passed("fence");

	ok(ibv_req_notify_cq(id->recv_cq, 1));
	go();
	hear(NULL);
	check(!readable(id->recv_cq_channel->fd, QUIET_MS));
	go();
	take_event(id->recv_cq);
	hear(NULL);
	passed("solicited events");
	go();

	hear(&note);
	check(query(id->qp).rq_psn == ((note.number + 1) & PSN_MASK));
	passed("queried PSNs");
	go();

	hear(NULL);
	/* It must have the region's offset in its page. */
	uint64_t chosen = (1ull << 40) + (uintptr_t)memory.region % getpagesize();
	int writable = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
	struct ibv_mr *moved = need(ibv_reg_mr_iova(id->pd, memory.region, REGION, chosen, writable));
	say((struct note){ chosen, moved->rkey, 0 }, 0);
	hear(NULL);
	check(holds(memory.region, 0, REGION, 3));
	passed("a chosen I/O address");

	struct ibv_mw_bind_info range = { mr, (uintptr_t)memory.region, REGION, IBV_ACCESS_REMOTE_WRITE };
	struct ibv_mw *window = need(ibv_alloc_mw(id->pd, IBV_MW_TYPE_1));
	ok(ibv_bind_mw(id->qp, window, &(struct ibv_mw_bind){ 0, IBV_SEND_SIGNALED, range }));
	next_success(id->send_cq);
	say((struct note){ .key = window->rkey }, 0);
	hear(NULL);
	check(holds(memory.region, 0, REGION, 10 + IBV_MW_TYPE_1));

	window = need(ibv_alloc_mw(id->pd, IBV_MW_TYPE_2));
	uint32_t key = ibv_inc_rkey(window->rkey);
	succeed((struct ibv_send_wr){ .opcode = IBV_WR_BIND_MW, .bind_mw = { window, key, range } });
	say((struct note){ .key = key }, 0);
	heard = hear(NULL);
	check(holds(memory.region, 0, REGION, 10 + IBV_MW_TYPE_2));
	passed("windows");
	check(heard.wc_flags & IBV_WC_WITH_INV && heard.invalidated_rkey == key);
	go();
	expect_async(IBV_EVENT_QP_ACCESS_ERR, id->qp);
	passed("remote invalidation");
}

int main(int count, char **words)
{
	if (count != 1 + ENDPOINT_WORDS)
		fail("usage: rare_verbs " ENDPOINT_USAGE);
	setlinebuf(stdout);
	struct endpoint endpoint = parse_endpoint(words + 1);
	id = open_endpoint(endpoint, IBV_QPT_RC);
	must(rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){ .qp_type = IBV_QPT_RC, .cap = { DEPTH, DEPTH, 1, 1, 0 } }));
	int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
		     IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND;
	mr = need(ibv_reg_mr(id->pd, &memory, sizeof memory, rights));
	post_receive(id->qp, SGE(memory.inbox));
	establish(endpoint, id, &(struct note){ (uintptr_t)&memory, mr->rkey, 0 }, &peer, sizeof peer);
	endpoint.listens ? target() : initiator();
	hang_up(endpoint, id);
}
