"""The ways in which providers put each meaning. Every gap is bounded, so matching is linear."""

_GAP = r"[^.|]{0,40}?"
_MONEY = r"(?:balance|credits?|funds?|points)"
_GONE = r"(?:exhausted|depleted|used up|too low|insufficient|not enough|run out|negative|expired)"
_OVER = r"(?:exceed(?:ed|s)?|reach(?:ed)?|hit|exhausted|used up|used all|out of)"
_KEY = (
    r"(?:(?:api|access|auth\w*|security|bearer|subscription)[ _-]?(?:key|token)|credentials?|jwt)"
)
_ACCOUNT = r"\b(?:account|organi[sz]ation|org|project|workspace|team|user|consumer|subscription)\b"

UNKNOWN_FIELD = (
    r"^(?:unknown|unrecogni[sz]ed|unsupported|unexpected|extra) (?:request )?(?:param|field|argu)",
    r"^invalid (?:value|type|schema|image|file|url)\b",
    # What follows is some other server's answer.
    r"(?:download|fetch)(?:ing)? (?:the )?(?:image|file|url|https?:)",
)
CONTENT_REFUSED = (
    r"content (?:management |usage )?(?:polic|filter|moderation|exists risk|violat)",
    rf"(?:input|prompt|content|request|output){_GAP}(?:flagged|considered high risk)",
    r"(?:inappropriate|unsafe|sensitive|prohibited|harmful) (?:content|words|information)",
    r"(?:blocked|rejected|refused|filtered)[^.]{0,20} (?:safety|guardrail|moderation)",
    rf"(?:content|prompt){_GAP} (?:is|was) blocked|censorship",
    r"violated guardrail|requires moderation|new_sensitive|敏感|不安全|内容(?:违规|审核|安全)",
)
MODEL_NOT_ALLOWED = (
    rf"(?:not|n't) (?:allowed|authori[sz]ed|permitted) to (?:access|use|invoke){_GAP}model",
    r"(?<! or you )(?:does not|do not|don't) have access to (?:the )?model",
    r"model access is denied|use case details|bedrock:InvokeModel|无权(?:使用|访问)模型",
    rf"not activated the model|model{_GAP}blocked at the (?:org|project)",
)
HELD_BY_OTHER_REQUESTS = (
    r"in[ -]flight (?:requests?|budget)",
    r"requests? (?:are |still )?in flight",
)
KEY_CAP = (
    r"key limit exceeded|budget (?:has been |limit )?exceeded|exceeded ?budget|over budget",
    rf"\bkey\b{_GAP}(?:spend(?:ing)? (?:limit|cap)|credit limit|quota (?:is )?exhausted)",
    r"token quota (?:is |has been )?(?:exhausted|not enough)|令牌额度",
)
NO_BALANCE = (
    r"(?:insufficient|not enough|out of|negative|no remaining|no more"
    rf"|zero)[\w ]{{0,20}}? {_MONEY}",
    rf"{_MONEY}\b{_GAP}{_GONE}",
    rf"(?:{_OVER}|depleted){_GAP}\b{_MONEY}\b",
    rf"(?:not|n't) have (?:any|enough|sufficient) {_MONEY}|\bno {_MONEY}\b|positive balance",
    r"in arrears|overdue|good standing|unpaid|(?:pay|outstanding) (?:past )?invoice|past due",
    r"please (?:recharge|top[ -]?up)|payment (?:is )?required|invalid.payment.instrument",
    r"billing (?:hard )?limit|billing (?:is not|to be|must be) (?:enabled|active)|credit limit",
    r"(?:please|to) enable billing|no payment method|delinquent",
    r"余额(?:不足|已用)|欠费|请充值|无可用资源包|用户额度不足",
)
PAID_FEATURE = (
    r"(?:extra usage|usage credits|paid plan|payment method|credit card)[\w ]{0,12} required",
    r"requires? (?:a )?(?:valid |paid |active )(?:credit card|plan|subscription)",
    r"out of extra usage",
)
TOO_LARGE = (
    r"(?:request|payload|body|entity|image|file|input)(?: size| body)? (?:is "
    r"|was )?too (?:large|big)",
    r"exceeds the maximum (?:allowed )?(?:size|number of bytes)|payload size exceeds",
)
SHORT_WINDOW = (
    r"(?:per|/|\ba|every|by)[ _-]?(?:\d{1,3} ?)?(?:min(?:ute)?|sec(?:ond)?)s?(?![a-z])",
    r"\b(?:[rtq]pm|[rq]ps)\b|per 60 ?s|并发|每分钟|每秒",
    r"concurrency|(?:concurrent|parallel) (?:requests?|connections?|sessions?)",
)
# A message may list every window. These say which one was hit.
HIT_SHORT_WINDOW = (
    rf"(?:{_OVER}|\bon\b)[^.]{{0,80}}(?:per[ _-]min|per[ _-]sec|\b[rt]pm\b)",
    r"(?:minute|second) limit exceeded|invalid|parameter",
)
NO_CAPACITY = (
    r"overload|high (?:demand|traffic|load)|heavy (?:load|traffic)|(?:too|is|server|system) busy",
    r"(?:no|at|over|insufficient|out of) capacity",
    r"capacity (?:is )?(?:temporarily )?(?:exceeded|full)",
    r"no (?:healthy )?deployments available|no (?:healthy upstream|instances available)",
    r"loading (?:the )?model|model.{0,80} is (?:currently |still )?loading|queue is full",
    r"requires more system memory|out of memory|负载已饱和|繁忙|访问量过大|过载",
    r"no available (?:channel|account|provider|server|worker)|无可用渠道",
)
PLAN_CAP = (
    rf"spend (?:alert|threshold)|{_OVER} your [\w ]{{0,30}}usage\b",
    rf"{_OVER}{_GAP}(?:usage|spend(?:ing)?|monthly|session|plan|trial|free[ -]tier) (?:limit|cap)",
    rf"(?:usage|spend(?:ing)?|monthly)[\w ]{{0,12}} (?:limit|cap|allowance)s?{_GAP}{_OVER}",
    r"(?:per|/|\ba)[ _-]?month|monthly (?:quota|spend)|call volume quota",
    r"spend(?:ing)? (?:limit|cap)",
    rf"(?:free (?:tier|trial|quota|allocated)|trial|plan|subscription){_GAP}(?:{_GONE}|ended)",
    r"使用上限|(?:额度|配额|次数)(?:已用[尽完]|不足|已?耗尽|已达)|套餐已到期|每月",
)
QUOTA = (
    rf"(?:{_OVER}|insufficient|\bno\b){_GAP}(?:quota|allowance|allocation)",
    rf"(?:quota|allowance){_GAP}(?:{_OVER}|{_GONE})",
)
THROUGHPUT_QUOTA = (r"check quota|per_base_model|quota increase|rate quota|too (?:many|quickly)",)
THROTTLED = (
    r"rate[ -]?limit|too many (?:requests|tokens|connections)|throttl|slow down",
    r"too (?:fast|quickly)",
    r"request rate|resource (?:has been )?exhausted|error code: 1015|频率|速率|限流|频繁",
)
CONTEXT_TOO_LONG = (
    r"context[ _]?(?:length|window|size|limit|overflow)",
    r"max(?:imum)?[ _](?:model|seq\w*|prompt)[ _]len",
    r"(?:prompt|input|messages?|conversation|text)(?: length)? (?:is |are |was )?too long",
    r"reduce the length|input token count|range of input length|too many (?:input|total) tokens",
    rf"(?:input|prompt|total){_GAP}(?:tokens?|length){_GAP}(?:exceed|must be <|longer than)",
    r"exceeded model token limit|tokens to keep|(?:上下文|输入|prompt).{0,8}(?:超长|过长|超[过出])",
)
DEPENDENCY_DOWN = (
    r"(?:reach|connect to|connecting to|connected to) (?:the )?(?:database|db|query engine|redis)",
    r"querying the database|database (?:error|is locked)|too many clients|connection pool",
    r"all connection attempts failed|connection (?:refused|reset|error)|upstream connect error",
    r"(?:tunnel|endpoint).{0,80} (?:is offline)|internal (?:server )?error|degraded function",
    r"(?:runner|process|engine)[\w ]{0,20} (?:terminated|crashed|stopped|dead)",
    r"temporarily unavailable",
)
REGION_BLOCKED = (
    rf"(?:country|countries|region|territory|location){_GAP}(?:not supported"
    r"|unsupported|restricted)",
    r"(?:not (?:available|supported|allowed)|unavailable) (?:in|from) (?:your|unsupported) "
    r"(?:country|countries|region|location)|地区不",
)
ACCOUNT_BLOCKED = (
    rf"{_ACCOUNT}[^|]{{0,80}}? (?:is|was|been) (?:\w+ )?"
    r"(?:suspended|disabled|deactivated|banned|blocked|locked|terminated|archived|inactive|restricted)",
    r"account (?:suspended|disabled|is not active)|access was terminated|封禁",
    r"账[户号]已?被?(?:禁用|锁定|冻结)",
)
UNVERIFIED = (r"must be verified|verify (?:your )?organi[sz]ation|实名认证",)
BAD_KEY = (
    rf"(?:invalid|incorrect|wrong|missing|expired|revoked|bad|no|malformed)[\w -]{{0,12}}?{_KEY}",
    rf"{_KEY}{_GAP}(?:invalid|not valid|incorrect|expired|revoked|missing|not found"
    r"|leaked|disabled)",
    # LiteLLM with no database knows its master key only.
    r"no connected db",
    r"\bAuthenticationError\b|(?:token|key) (?:has |is )?expired",
    r"user not found|authentication (?:failed|fails)|unauthenticated|^(?:401 )?unauthori[sz]ed\W*$",
    r"无效的?(?:令牌|密钥)|(?:令牌|密钥)(?:已过期|无效|验证失败|不正确)|身份验证失败|鉴权失败",
)
UNKNOWN_MODEL = (
    r"(?:model|deployment|engine)s?\b.{0,160}?(?:not found|(?:does )?not exist|decommissioned"
    r"|deprecated|retired|no longer (?:available|supported)|end of its life|not supported by any)",
    r"(?:unknown|invalid|unsupported|no such|not a valid|not a chat) model|model identifier",
    r"no (?:endpoints|allowed providers)|non-serverless|on-demand throughput",
    r"^model: |no models? loaded|模型不存在",
)
UNKNOWN_ROUTE = (
    r"(?:unexpected|unknown|invalid|unrecogni[sz]ed) (?:request )?(?:endpoint|url|route|path)",
    r"method not allowed|cannot (?:post|get) /",
)
PASSING = (r"(?:retry|try again) (?:shortly|later|soon|in a (?:moment|few|bit))|temporar|稍后",)
NOT_PERMITTED = (
    r"permission denied|access denied|(?:not|n't) have permission|insufficient permissions?",
    r"missing scopes|only authori[sz]ed for|operation not allowed|has not been used in project",
)
UNPARSEABLE = (
    r"(?:not|n't|failed to|unable to) (?:parse|decode) (?:the )?(?:json|request)(?! body into)",
    r"(?:body|request) is not valid json|json\.exception\.parse_error",
)
# Local servers send these as 500.
UNSUPPORTED = (
    r"(?:does not|doesn't) support|(?:is|are) not supported|requires --",
    r"unsupported (?:param|content)",
    r"failed to deserialize the json body|unknown variant",
    r"roles must alternate|invalid (?:param|argument|message|role|image|grammar|tool)|参数",
    r"UnsupportedParamsError|failed to parse (?:grammar|messages|tools)|validation errors? for",
)
BAD_PARAMETER = (
    r"\b(?:parameter|param|argument|field|property|schema)s?\b|must (?:be|have|contain)|should be",
    r"not permitted|is required|max(?:imum)?[ _](?:\w{1,12}[ _])?tokens|unknown name|invalid '",
)
TIMED_OUT = (r"timed out|deadline exceeded|gateway time-?out|(?:request|read|upstream) timeout",)
