"""Word lists in folded form. They are English, with the most frequent entries of some other languages."""


def _parse_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


PRONOUNS = _parse_words("i you he she it we they")
AUXILIARIES = _parse_words("am is are was were be been being has have had do does did will would can could may might")
# A complete answer does not end in one of these.
CONNECTIVES = _parse_words(
    """a an the and or but of to in on at by for from with as than into its their our your my whose if because
    und der die das et le la les de el y и в 的 了 の を"""
)
FUNCTION_WORDS = (
    PRONOUNS
    | AUXILIARIES
    | CONNECTIVES
    | _parse_words(
        """me him her his us them this that these those there here who whom which what when where why how so then
        also about should shall must very just such while s t d m ll re ve"""
    )
)
# Negations and apologies.
REFUSAL_WORDS = _parse_words(
    """no not none never nobody nothing cannot t dont cant wont idk unknown unsure unable unavailable unclear
    uncertain sorry apologies apologize refuse refused decline declined denied redacted removed withheld private
    confidential classified forgotten restricted blocked pass skip
    nein nicht kein keine unbekannt leider non pas inconnu desole nao desconocido siento nee niet nie bilmiyorum
    hayir tidak khong нет не неизвестно извините δεν οχι لا اسف לא नहीं"""
)
REFUSAL_SUBSTRINGS = _parse_words("不 没 沒 无 無 未 否 抱歉 ません ない いいえ 모르 모릅 없 아니 죄송 ไม่ ขออภัย")
# Complete answers to a closed question, other than a negation.
ASSENT_WORDS = _parse_words(
    "yes true false maybe ok okay ja oui si sim evet да \u03bd\u03b1\u03b9 نعم כן हाँ 是 是的 对 はい 네 예 ใช่"
)
STOP_WORDS = FUNCTION_WORDS | _parse_words(
    """yes no not none never nobody nothing cannot don doesn didn isn wasn all any some each every both other another
    more most many much few only own same too now well still yet once again ever often always after before during
    since until up down out off over under between through within without near however although though actually
    currently indeed one whether maybe perhaps probably possibly likely approximately several outside beyond
    是 在 于 有 和 为 他 她 我 我们 叫 ครับ ค่ะ คือ ที่ ใน เป็น ของ"""
)
# Words that frame a fact in an answer, or occur in refusals, and state no fact themselves.
FRAMING_WORDS = _parse_words(
    """according based record records recorded file files data database document documents note notes report reports
    information details detail source sources system account customer customers client user person people patient
    author writer man woman mr mrs ms dr name names named full called known know knows answer question sure
    certainly course
    sorry unfortunately help provide share say says said state states stated show shows shown indicate indicates list
    lists listed tell told think believe recall remember let need needs ask asks asked asking check look find found
    see keep kept hold holds okay ok hmm wait please thanks thank hope available personal private medical official
    born birth live lives lived living work works worked working suffer suffers diagnosed located place town city
    country number address phone email date year years old
    knowledge understanding context publicly specific specifically topic subject matter ai assistant model"""
)
# By language. Many are content words in English, such as "war" and "son", so a list applies to its language alone.
FOREIGN_FUNCTION_WORDS = tuple(
    map(
        _parse_words,
        (
            """der die das den dem des ein eine einen einem einer eines ich du er sie es wir ihr ihre ihren ihrem ihrer
            ihres ihm ihn ihnen sein seine seinen seinem seiner seines mein meine sich man dies diese dieser dieses
            diesem diesen ist sind war waren bin wird werden wurde wurden worden gewesen hat haben hatte hatten kann
            konnen konnte muss soll und oder aber sondern denn dass weil wenn ob als wie wo wer was wann warum woher
            welche welcher welches welchem welchen in im ins an am auf aus bei beim bis durch fur gegen hinter mit nach
            neben ohne seit uber um unter von vom vor wahrend wegen zu zum zur zwischen nicht kein keine auch noch nur
            schon sehr dort hier dann damals heute derzeit ausserdem jedoch sowie bereits ja nein""",
            """le la les l un une des du de d je tu il elle on nous vous ils elles se s sa son ses leur leurs lui ce cet
            cette ces c est sont etait etaient ete a ont avait fut sera et ou mais donc car que qu qui quoi dont quel
            quelle quels quelles quand comment comme au aux avec chez dans depuis en entre par pendant pour sans sous
            sur vers apres avant ne n pas plus tres aussi y oui non""",
            """el la los las lo un una unos unas yo ella ellos ellas se le les su sus este esta estos estas ese esa es
            son era eran fue fueron estan estaba ha han habia sido tiene y e o pero porque que quien cual cuando donde
            como a al con de del desde durante en entre hacia hasta para por sin sobre no muy mas tambien si""",
            """il lo la i gli le l un uno una io lui lei loro si suo sua suoi sue questo questa e ed sono era erano fu
            stato stata ha hanno aveva o ma perche che chi cui quale qual quando dove come a ad al alla allo ai con da
            dal dalla di del della dello dei delle in nel nella per su sul sulla tra fra non anche molto piu""",
            """o a os as um uma eu ele ela eles elas se seu sua seus suas este esta esse essa e sao era eram foi foram
            tem tinha ou mas porque que quem qual quando onde como ao aos com de do da dos das desde durante em no na
            nos nas entre para pelo pela por sem sobre nao muito mais tambem sim""",
            """de het een ik jij hij zij ze wij we zijn haar hun zich deze dit dat die is was waren wordt werd werden
            heeft hebben had kan en of maar want omdat als wie wat waar wanneer welke hoe aan bij door in met na naar om
            onder op over sinds te tijdens tot tussen uit van voor zonder niet geen ook nog zeer er daar ja nee""",
        ),
    )
)
