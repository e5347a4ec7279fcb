/* QEMU's aarch64 `virt,highmem=off` as a board for C. It starts the card, and then calls main. */
#include <bareverbs.h>

enum { SYS_OPEN = 1, SYS_READ = 6, SYS_EXIT = 0x18, APPLICATION_EXIT = 0x20026 };
enum { UART = 0x09000000, NANOSECONDS = 1000000000 };

static uint8_t dma[20 << 20], heap[2 << 20];

int main(void);

static long semihost(long operation, uintptr_t first, uintptr_t second, uintptr_t third)
{
	uintptr_t arguments[] = { first, second, third };
	register long result __asm__("x0") = operation;
	register uintptr_t *block __asm__("x1") = arguments;
	__asm__ volatile("hlt #0xf000" : "+r"(result) : "r"(block) : "memory");
	return result;
}

int puts(const char *text)
{
	volatile uint32_t *data = (volatile uint32_t *)UART;
	while (*text)
		*data = *text++;
	return *data = '\n';
}

static void log_line(const char *line) { puts(line); }

static uint64_t nanoseconds(void)
{
	uint64_t ticks, frequency;
	__asm__ volatile("mrs %0, cntvct_el0; mrs %1, cntfrq_el0" : "=r"(ticks), "=r"(frequency));
	return ticks / frequency * NANOSECONDS + ticks % frequency * NANOSECONDS / frequency;
}

/* The host's generator stands in for the one that a real chip has. */
static int entropy(void *bytes, size_t count)
{
	static const char path[] = "/dev/urandom";
	static long file;
	if (!file)
		file = semihost(SYS_OPEN, (uintptr_t)path, 0, sizeof path - 1);
	return semihost(SYS_READ, file, (uintptr_t)bytes, count);
}

void board_main(void)
{
	struct bareverbs_board board = {
		.configuration = { 0x3f000000, 16 << 20 },
		.window = { 0x10000000, 0x2eff0000 },
		.enumerate = 1,
		.ram = { 0x40000000, 128 << 20 },
		.dma = { (uintptr_t)dma, sizeof dma },
		.heap = { (uintptr_t)heap, sizeof heap },
		.connections = 8,
		.address = "10.0.0.2/24",
		.nanoseconds = nanoseconds,
		.entropy = entropy,
		.log = log_line,
	};
	semihost(SYS_EXIT, APPLICATION_EXIT, bareverbs_start(&board) || main(), 0);
}
