/*
 * A client of the key-value example: stores entries, reads each back, stays idle until the file
 * WAKE appears, and does both again.
 */
#include "../../../transport/examples/linux/endpoint.h"
#include "clock.h"

enum { ROUNDS = 100, BUCKET_ENTRIES = 8 };
/* Half the tick of an idle node. One that no interrupt woke would take a whole tick for each PUT. */
enum { SLOW_MILLISECONDS = 50 };

struct entry {
	uint32_t checksum;
	char key[32];
	uint32_t len;
	char value[88];
};

/* As RemoteSlice::to_bytes writes it. */
struct __attribute__((packed)) table {
	uint64_t address, len;
	uint32_t key;
};

static struct {
	struct entry put, bucket[BUCKET_ENTRIES];
	uint8_t answer;
} memory;

static uint32_t crc32(const void *data, size_t len)
{
	uint32_t crc = ~0u;
	for (const uint8_t *byte = data; len--; byte++) {
		crc ^= *byte;
		for (int bit = 0; bit < 8; bit++)
			crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
	}
	return ~crc;
}

static void execute(struct rdma_cm_id *id, struct ibv_send_wr request, struct ibv_sge bytes)
{
	struct ibv_send_wr *refused;
	request.sg_list = &bytes;
	request.num_sge = 1;
	request.send_flags = IBV_SEND_SIGNALED;
	must(errno = ibv_post_send(id->qp, &request, &refused));
	next_success(id->send_cq);
}

static void put_and_get(struct rdma_cm_id *id, uint32_t key, struct table table, int number)
{
	struct entry *put = memset(&memory.put, 0, sizeof *put);
	snprintf(put->key, sizeof put->key, "key %d", number % ROUNDS);
	put->len = htole32(snprintf(put->value, sizeof put->value, "value %d", number));
	put->checksum = htole32(crc32(put->key, sizeof *put - sizeof put->checksum));

	memory.answer = UINT8_MAX;
	struct ibv_sge into = { (uintptr_t)&memory.answer, sizeof memory.answer, key };
	struct ibv_recv_wr *refused, receive = { .sg_list = &into, .num_sge = 1 };
	must(errno = ibv_post_recv(id->qp, &receive, &refused));
	execute(id, (struct ibv_send_wr){ .opcode = IBV_WR_SEND },
		(struct ibv_sge){ (uintptr_t)put, sizeof *put, key });
	next_success(id->recv_cq);
	if (memory.answer)
		fail("PUT %d was answered with %d", number, memory.answer);

	uint64_t bucket = crc32(put->key, sizeof put->key) % (be64toh(table.len) / sizeof memory.bucket);
	struct ibv_send_wr get = {
		.opcode = IBV_WR_RDMA_READ,
		.wr.rdma = { be64toh(table.address) + bucket * sizeof memory.bucket, be32toh(table.key) },
	};
	execute(id, get, (struct ibv_sge){ (uintptr_t)memory.bucket, sizeof memory.bucket, key });
	for (int place = 0; place < BUCKET_ENTRIES; place++)
		if (!memcmp(&memory.bucket[place], put, sizeof *put))
			return;
	fail("GET %d did not find what was stored", number);
}

int main(int count, char **words)
{
	if (count != 2 + ENDPOINT_WORDS)
		fail("usage: kv_client " ENDPOINT_USAGE " WAKE");
	struct endpoint endpoint = parse_endpoint(words + 1);
	struct rdma_cm_id *id = open_endpoint(endpoint, IBV_QPT_RC);
	struct ibv_qp_init_attr queues = { .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1, 0 } };
	must(rdma_create_qp(id, NULL, &queues));
	uint32_t key = need(ibv_reg_mr(id->pd, &memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE))->lkey;
	struct table nothing = { 0 }, table;
	establish(endpoint, id, &nothing, &table, sizeof table);

	put_and_get(id, key, table, 0);
	puts("idle");
	while (access(words[1 + ENDPOINT_WORDS], F_OK))
		usleep(100 * 1000);
	int slow = 0;
	for (int number = ROUNDS; number < 2 * ROUNDS; number++) {
		double began = seconds();
		put_and_get(id, key, table, number);
		slow += (seconds() - began) * 1000 >= SLOW_MILLISECONDS;
	}
	printf("stored and read %d: slow=%d\n", ROUNDS, slow);
	hang_up(endpoint, id);
}
