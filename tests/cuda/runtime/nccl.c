// NCCL through files in $NULL_CUDA_MAIL, under torch's own ProcessGroupNCCL.
//
// A call is complete when it returns. As in NCCL, making a communicator waits for all its ranks. Where NCCL would hang
// or mix numbers up, because the ranks disagree on a call, this aborts.
#include <limits.h>
#include <nccl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "card.h"

enum { MOST_RANKS = 64, MOST_RECEIVES = 256 };

long null_collectives;

struct ncclComm {
  ncclUniqueId id;
  int size, rank;
  long collectives, sent[MOST_RANKS], received[MOST_RANKS];
};

// What both ends of a message must agree on. `detail` is the root, or the kind of reduction.
typedef struct {
  char name[16];
  long count, type, detail;
} Call;

static size_t bytes_of(Call call) {
  switch (call.type) {
    case ncclInt64: case ncclUint64: case ncclFloat64: return call.count * 8;
    case ncclInt32: case ncclUint32: case ncclFloat32: return call.count * 4;
    case ncclFloat16: case ncclBfloat16: return call.count * 2;
    default: return call.count;
  }
}

// Messages. Sends are numbered from 0 up for each pair of ranks, and collectives from -1 down.

static void name_message(char *path, ncclComm_t comm, long number, int from, int to) {
  snprintf(path, PATH_MAX, "%s/%s.%ld.%d.%d", getenv("NULL_CUDA_MAIL"), comm->id.internal, number, from, to);
}

static void post(ncclComm_t comm, long number, int to, Call call, const void *data) {
  char path[PATH_MAX], draft[PATH_MAX + 1];
  name_message(path, comm, number, comm->rank, to);
  sprintf(draft, "%s~", path);
  FILE *file = fopen(draft, "w");
  fwrite(&call, sizeof call, 1, file);
  fwrite(data, 1, bytes_of(call), file);
  fclose(file);
  rename(draft, path);
}

static void fetch(ncclComm_t comm, long number, int from, Call call, void *data) {
  char path[PATH_MAX];
  name_message(path, comm, number, from, comm->rank);
  FILE *file;
  while (!(file = fopen(path, "r"))) usleep(500);
  Call theirs = {0};
  if (!fread(&theirs, sizeof theirs, 1, file) || memcmp(&call, &theirs, sizeof call) ||
      fread(data, 1, bytes_of(call), file) != bytes_of(call)) {
    fprintf(stderr, "null NCCL: rank %d calls %s on %ld numbers of type %ld, but rank %d calls %s on %ld of type %ld\n",
            comm->rank, call.name, call.count, call.type, from, theirs.name, theirs.count, theirs.type);
    abort();
  }
  fclose(file);
  unlink(path);
}

typedef enum { THE_SAME_TO_ALL, A_PART_TO_EACH } Sending;

// Sends to every rank, and writes what each has sent into `all`, in the order of the ranks.
static ncclResult_t exchange(ncclComm_t comm, Call call, const char *own, Sending sending, char *all) {
  size_t bytes = bytes_of(call), stride = sending == A_PART_TO_EACH ? bytes : 0;
  long number = -++comm->collectives;
  null_collectives++;
  for (int rank = 0; rank < comm->size; rank++) post(comm, number, rank, call, own + rank * stride);
  for (int rank = 0; rank < comm->size; rank++) fetch(comm, number, rank, call, all + rank * bytes);
  return ncclSuccess;
}

// Reductions. A long double holds every value of every type.

typedef union {
  float number;
  uint32_t bits;
} Float;

static long double load(const void *data, long index, ncclDataType_t type) {
  switch (type) {
    case ncclInt8: return ((int8_t *)data)[index];
    case ncclUint8: return ((uint8_t *)data)[index];
    case ncclInt32: return ((int32_t *)data)[index];
    case ncclInt64: return ((int64_t *)data)[index];
    case ncclFloat16: return ((_Float16 *)data)[index];
    case ncclBfloat16: return (Float){.bits = (uint32_t)((uint16_t *)data)[index] << 16}.number;
    case ncclFloat32: return ((float *)data)[index];
    case ncclFloat64: return ((double *)data)[index];
    default: abort();
  }
}

static uint16_t nearest_bfloat16(float number) {
  uint32_t bits = (Float){number}.bits;
  return number != number ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static void store(void *data, long index, ncclDataType_t type, long double value) {
  switch (type) {
    case ncclInt8: ((int8_t *)data)[index] = value; break;
    case ncclUint8: ((uint8_t *)data)[index] = value; break;
    case ncclInt32: ((int32_t *)data)[index] = value; break;
    case ncclInt64: ((int64_t *)data)[index] = value; break;
    case ncclFloat16: ((_Float16 *)data)[index] = value; break;
    case ncclBfloat16: ((uint16_t *)data)[index] = nearest_bfloat16(value); break;
    case ncclFloat32: ((float *)data)[index] = value; break;
    case ncclFloat64: ((double *)data)[index] = value; break;
    default: abort();
  }
}

static long double combined(long double a, long double b, ncclRedOp_t reduction) {
  switch (reduction) {
    case ncclSum: case ncclAvg: return a + b;
    case ncclProd: return a * b;
    case ncclMax: return b > a || b != b ? b : a;
    case ncclMin: return b < a || b != b ? b : a;
    default: abort();
  }
}

// A rank with no `result` only takes part.
static ncclResult_t reduce(ncclComm_t comm, Call call, const void *own, Sending sending, ncclRedOp_t reduction,
                           void *result) {
  char *all = malloc(bytes_of(call) * comm->size);
  exchange(comm, call, own, sending, all);
  for (long index = 0; result && index < call.count; index++) {
    long double value = load(all, index, call.type);
    for (int rank = 1; rank < comm->size; rank++)
      value = combined(value, load(all, rank * call.count + index, call.type), reduction);
    store(result, index, call.type, reduction == ncclAvg ? value / comm->size : value);
  }
  free(all);
  return ncclSuccess;
}

// Communicators.

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  static int made;
  *id = (ncclUniqueId){0};
  sprintf(id->internal, "%d-%d", getpid(), made++);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
  if (size > MOST_RANKS) return ncclInvalidArgument;
  *comm = malloc(sizeof **comm);
  **comm = (struct ncclComm){id, size, rank};
  char nothing = 0;
  return exchange(*comm, (Call){"init"}, &nothing, THE_SAME_TO_ALL, &nothing);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
  return ncclCommInitRank(comm, size, id, rank);
}

// The ranks that give the same colour get a communicator, in the order of their keys.
ncclResult_t ncclCommSplit(ncclComm_t comm, int colour, int key, ncclComm_t *part, ncclConfig_t *config) {
  int own[2] = {colour, key}, all[MOST_RANKS][2], size = 0, rank = 0;
  exchange(comm, (Call){"split", 2, ncclInt32}, (char *)own, THE_SAME_TO_ALL, (char *)all);
  *part = NULL;
  if (colour == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  for (int other = 0; other < comm->size; other++) {
    if (all[other][0] != colour) continue;
    size++;
    rank += all[other][1] < key || (all[other][1] == key && other < comm->rank);
  }
  ncclUniqueId id = {0};
  sprintf(id.internal, "%.90s-%ld-%d", comm->id.internal, comm->collectives, colour);
  return ncclCommInitRank(part, size, id, rank);
}

#define ANSWER(place, value) (*(place) = (value), ncclSuccess)

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) { return ANSWER(error, ncclSuccess); }
ncclResult_t ncclCommCount(const ncclComm_t comm, int *size) { return ANSWER(size, comm->size); }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) { return ANSWER(rank, comm->rank); }

// Collectives.

ncclResult_t ncclAllReduce(const void *own, void *result, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                           ncclComm_t comm, cudaStream_t stream) {
  return reduce(comm, (Call){"all-reduce", count, type, reduction}, own, THE_SAME_TO_ALL, reduction, result);
}

ncclResult_t ncclReduce(const void *own, void *result, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  Call call = {"reduce", count, type, root};
  return reduce(comm, call, own, THE_SAME_TO_ALL, reduction, comm->rank == root ? result : NULL);
}

ncclResult_t ncclReduceScatter(const void *own, void *result, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                               ncclComm_t comm, cudaStream_t stream) {
  return reduce(comm, (Call){"reduce-scatter", count, type, reduction}, own, A_PART_TO_EACH, reduction, result);
}

ncclResult_t ncclAllGather(const void *own, void *all, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return exchange(comm, (Call){"all-gather", count, type}, own, THE_SAME_TO_ALL, all);
}

ncclResult_t ncclAlltoAll(const void *own, void *all, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  return exchange(comm, (Call){"all-to-all", count, type}, own, A_PART_TO_EACH, all);
}

ncclResult_t ncclBroadcast(const void *own, void *result, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  Call call = {"broadcast", count, type, root};
  char *all = malloc(bytes_of(call) * comm->size);
  exchange(comm, call, comm->rank == root ? own : result, THE_SAME_TO_ALL, all);
  memcpy(result, all + root * bytes_of(call), bytes_of(call));
  free(all);
  return ncclSuccess;
}

ncclResult_t ncclBcast(void *data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

// Sends and receives. A receive waits at the end of its group. A send returns at once but, as a large one does in
// NCCL, it keeps the card busy until it has been received.

typedef struct Send {
  char path[PATH_MAX];
  struct Send *earlier;
} Send;

static __thread Send *latest_send;

void null_await_sends(void) {
  for (Send *send; (send = latest_send); free(send)) {
    while (!access(send->path, F_OK)) usleep(500);
    latest_send = send->earlier;
  }
}

typedef struct {
  ncclComm_t comm;
  int from;
  Call call;
  void *data;
} Receive;

static __thread Receive receives[MOST_RECEIVES];
static __thread int receives_due, open_groups;

ncclResult_t ncclGroupStart(void) {
  open_groups++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
  if (--open_groups) return ncclSuccess;
  for (Receive *each = receives; each < receives + receives_due; each++)
    fetch(each->comm, each->comm->received[each->from]++, each->from, each->call, each->data);
  receives_due = 0;
  return ncclSuccess;
}

ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int to, ncclComm_t comm,
                      cudaStream_t stream) {
  Send *send = malloc(sizeof *send);
  name_message(send->path, comm, comm->sent[to], comm->rank, to);
  send->earlier = latest_send;
  latest_send = send;
  post(comm, comm->sent[to]++, to, (Call){"send", count, type}, data);
  return ncclSuccess;
}

ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int from, ncclComm_t comm, cudaStream_t stream) {
  if (receives_due == MOST_RECEIVES) return ncclInvalidUsage;
  ncclGroupStart();
  receives[receives_due++] = (Receive){comm, from, (Call){"send", count, type}, data};
  return ncclGroupEnd();
}
